"""`sm12x doctor`: what will run where, before any weights load. Imports no engine."""
