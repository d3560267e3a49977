"""What a checkpoint holds, found without loading weights or importing an engine."""
