# hearthd calls only libllama and libmtmd. Leaving out llama.cpp's common library halves the build.
set(LLAMA_BUILD_COMMON OFF)
