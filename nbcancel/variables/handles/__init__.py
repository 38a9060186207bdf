"""Values that cannot leave a worker (*residents*), and the handles that stand for them."""
