"""One module for each library, imported only by the process that times it.

A module has `prepare(data)`, which is not timed, and a function for each kind of fit. That takes
the prepared data and the job's settings, fits, and returns the fit's methods by name, as functions
of no arguments. Methods of one name are compared. "new rows" returns its estimates, "ate" a number,
"save" the file's path, and "draws" (which is not timed) the draws for the first new rows.
"""
