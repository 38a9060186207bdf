"""All that belongs to a notebook besides its variables: its own modules, and its settings.

The receiver puts them in place in this order, before it loads any variable:

1. the plain settings, as a module's top level or a value's loading may depend on them;
2. the user's modules, from their source, and the plain settings again, which that may have reset;
3. the values of *places*, that is the modules' state and the settings that are objects. These are
   in one pickle with the variables, so that both can refer to the same objects.

Of the last, a patch or a formatter is held back until the variables that it may use are there.
"""
