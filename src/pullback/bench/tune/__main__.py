from pullback.bench.tune.search import main

main()
