"""What stands between transformers and torch.export, and one engine that applies and undoes the fixes."""
