from reshard._cli import main

main()
