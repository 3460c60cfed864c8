"""Plots and widgets. Nothing here loads until it is used."""
