"""Recording each process's calls, and turning the records into a table, a trace and a picture."""
