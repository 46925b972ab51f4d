"""UFC-BERT: one bidirectional transformer for text, references and preserved regions."""
