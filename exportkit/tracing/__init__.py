"""From a module to an ExportedProgram that is right at every size."""
