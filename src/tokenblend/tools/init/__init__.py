"""`init`: from folders, files and Hub datasets to a blend file that runs."""
