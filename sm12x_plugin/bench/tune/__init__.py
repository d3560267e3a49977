"""`sm12x tune`: the fastest plans for a model on the card at hand."""
