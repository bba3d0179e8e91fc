"""These modules run a static program on several devices, on several ranks, or with servers."""
