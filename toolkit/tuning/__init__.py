"""Measuring, checking and searching. Plain calls import only `tuned`, so this stays empty."""
