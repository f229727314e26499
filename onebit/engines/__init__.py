"""All that differs between engines. Nothing outside this package asks which kind it has."""
