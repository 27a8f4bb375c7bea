from cattctl.cli import main

main()
