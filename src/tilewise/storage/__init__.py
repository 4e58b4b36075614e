"""Reading and writing arrays: sources, sinks, file formats and unfinished outputs."""
