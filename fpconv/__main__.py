from fpconv.cli import main

main()
