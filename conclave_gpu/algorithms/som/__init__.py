"""Self-organizing maps, FlowSOM's metaclusters and their stability."""
