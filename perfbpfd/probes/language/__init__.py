"""What expressions are made of: their syntax, C types, typed nodes and printers. Nothing here touches the kernel."""
