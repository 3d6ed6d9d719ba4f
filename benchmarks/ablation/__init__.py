"""What each method and each preset gains on real data. Run `python -m benchmarks.ablation`."""
