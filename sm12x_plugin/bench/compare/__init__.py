"""`sm12x compare`: measures two servers under the same loads, one after the other."""
