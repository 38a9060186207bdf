"""What the tests and benchmarks drive nbcancel with."""
