"""`sm12x compare`: one server without the plugin and one with it, under the same load."""
