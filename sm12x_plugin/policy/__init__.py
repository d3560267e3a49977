"""What may run on which card, and why. Both engines and doctor decide with this, and only this."""
