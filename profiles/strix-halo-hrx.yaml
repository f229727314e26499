format: 1
description: HRX on Strix Halo with four slots. Its rules add the shared KV cache and the dispatch fix.
device: hrx
parallel: 4
