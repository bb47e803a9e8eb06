"""Compare a step with its fp32 twin, blame an operator, and find a cure. It knows no Task, dataset or framework."""
