"""Every private name of torch and transformers that exportkit uses, and every probe of their versions."""
