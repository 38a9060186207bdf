"""Starting a worker, and ending it with all its descendants.

Linux:      caller --starts-> fork server --forks-> supervisor --forks-> worker
elsewhere:  caller --starts-> supervisor --starts-> worker
"""
