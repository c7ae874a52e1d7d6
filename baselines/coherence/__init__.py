"""The temporal-coherence detector, which classifies the pairwise similarities of a recording's window embeddings."""
