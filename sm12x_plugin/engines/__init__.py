"""The only code that imports a serving engine."""
