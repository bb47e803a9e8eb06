"""DataFrames, plots and HTML. Reads study folders, and never imports torch."""
