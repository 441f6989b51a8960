# scripts/test has llama.cpp's project include this. Only ggml's arithmetic needs optimising.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O0)
cmake_language(DEFER CALL target_compile_options test-backend-ops PRIVATE -O0)
