"""What users get from a model: tables, explanations and exports."""
