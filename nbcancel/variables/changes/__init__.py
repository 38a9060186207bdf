"""Write-back: makes the notebook's own objects show what a step did to its copies of them.

Sending the variables back would not do. A name would get a new object, while its aliases, the
views of it and the containers that hold it kept the old one. So the old objects change in place.

An object that was sent and the worker's copy of it are *twins* (see ``pickling.twins``). Before
the cell runs, the worker takes a *baseline*: for each twin, it looks at each *aspect* that can
change, such as its contents or its attributes. It looks only one level deep, as a change to an
item is a change to that item's own twin. Afterwards it looks again, and each aspect that differs
gives a *patch*, which the kernel applies to the original. The memory under arrays is compared in
chunks instead. A twin that no patch can bring up to date is *replaced* by a copy, which in turn
changes every twin that refers to it. Each patch can be undone, so a reply that fails to load
leaves the notebook as it was.

During a background step the notebook may change the originals too, so the kernel keeps a baseline
of its own. ``merging`` joins changes to different parts of an object, and ``transfer.conflicts``
withholds the step's version of a variable in which both changed the same part.

The gaps: a change that an object's pickle does not show is missed, and a container that was not
sent keeps the old object when that is replaced.
"""
