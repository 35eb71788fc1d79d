"""What points near x can show of an objective: gradients, scales, curvature and noise."""
