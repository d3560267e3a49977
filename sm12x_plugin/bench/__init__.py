"""`sm12x bench`: the plugin's kernels beside the engines' and the floor."""
