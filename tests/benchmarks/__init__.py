"""The scoreboard: our speed beside the fastest peer's. See README.md."""
