"""The only code that touches the insides of IPython's shell and of ipykernel."""
