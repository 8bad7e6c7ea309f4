"""What people are shown: the report, Events, traces and the log."""
