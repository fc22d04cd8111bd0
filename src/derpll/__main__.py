from derpll.cli import main

main()
