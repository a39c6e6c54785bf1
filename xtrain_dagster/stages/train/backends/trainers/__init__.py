"""One translation for each program. Adding one is a file here and a column of the table."""
