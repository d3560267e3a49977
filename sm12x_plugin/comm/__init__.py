"""Whether the cards of one host can reach each other, and how fast."""
