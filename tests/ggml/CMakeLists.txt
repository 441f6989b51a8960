# The plug-in's tests. TILEWRIGHT_LLAMA_LIBRARIES must also hold test-backend-ops.

# python/tests/test_llama.py runs this, with the plug-in that lies beside it.
if(EXISTS "${TILEWRIGHT_LLAMA_LIBRARIES}/libllama.so")
  add_executable(run_model run_model.cpp)
  target_compile_features(run_model PRIVATE cxx_std_20)
  target_compile_definitions(run_model PRIVATE TILEWRIGHT_LLAMA_LIBRARIES="${TILEWRIGHT_LLAMA_LIBRARIES}")
  target_include_directories(run_model SYSTEM PRIVATE "${TILEWRIGHT_LLAMA_SOURCE}/include")
  target_link_libraries(run_model PRIVATE "${TILEWRIGHT_LLAMA_LIBRARIES}/libllama.so" tilewright_ggml_base)
endif()
set_target_properties(tilewright_ggml PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

# Runs those of llama.cpp's own cases whose operator is in the list, and whose parameters match.
function(tilewright_backend_test name operators parameters)
  add_test(NAME ggml_${name} COMMAND "${TILEWRIGHT_LLAMA_LIBRARIES}/test-backend-ops" -b Tilewright
                                     -o "${operators}" -p "${parameters}")
  # It also succeeds if it finds no such back end, or no such case.
  set_tests_properties(ggml_${name} PROPERTIES
    ENVIRONMENT "GGML_BACKEND_PATH=$<TARGET_FILE:tilewright_ggml>;OMP_WAIT_POLICY=passive"
    PASS_REGULAR_EXPRESSION " [1-9][0-9]*/[0-9]+ tests passed" FAIL_REGULAR_EXPRESSION FAIL)
endfunction()

set(small "^(?!.*([^.0-9][0-9]{4,}[^.0-9]|be1=700))") # No size has four digits.
tilewright_backend_test(functions "SCALE,CLAMP,SQRT?,ABS,NEG,EXP,TANH,RELU,SIGMOID,SILU,SOFTPLUS,GELU.*,.*GLU.*" "${small}type=f32")
tilewright_backend_test(rows "ADD,DIV,.*NORM_MUL.*,ROPE,.ET_ROWS,CONT" "${small}type(_src=f32,type_dst)?=f32")
tilewright_backend_test(products "MUL_MAT,MUL_MAT_ID" "type_a=(f16|q4_K|iq2_xs),type_b=f32.*,m=(16|65),n=[0-9]{1,2},k=256,")
tilewright_backend_test(shared_experts MUL_MAT_ID_SHARED "n=[19]")
tilewright_backend_test(recurrent "SSM_CONV.*,SSM_SCAN.*,GATED_DELTA_NET"
                        "ne_b=.4,1024,|n_head=16,.*n_seq_tokens=([148]|65),n_seqs=2|head_count=[48],head_size=(32|64),n_seq_tokens=([14]|65),")
tilewright_backend_test(attention FLASH_ATTN_EXT "hsk=64,.*kv=113,nb=3,|n_cells=1000,.*nb=1,")

# Checks what the plug-in says if it was compiled with `from` replaced by `to` in ggml's headers.
function(tilewright_compatibility_test name from to message)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/${name}")
  file(GLOB headers "${TILEWRIGHT_LLAMA_SOURCE}/ggml/include/*.h" "${TILEWRIGHT_LLAMA_SOURCE}/ggml/src/*.h")
  foreach(header IN LISTS headers)
    file(READ "${header}" text)
    string(REPLACE "${from}" "${to}" text "${text}")
    cmake_path(GET header FILENAME file)
    file(WRITE "${folder}/${file}.new" "${text}")
    file(COPY_FILE "${folder}/${file}.new" "${folder}/${file}" ONLY_IF_DIFFERENT)
  endforeach()
  add_executable(ggml_${name} compatibility_test.cpp ../../integrations/ggml/compatibility.cpp)
  target_compile_options(ggml_${name} PRIVATE -O0)
  target_include_directories(ggml_${name} SYSTEM BEFORE PRIVATE "${folder}")
  target_link_libraries(ggml_${name} PRIVATE tilewright::headers tilewright_ggml_base)
  add_test(NAME ggml_${name} COMMAND ggml_${name})
  set_tests_properties(ggml_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${message}")
endfunction()

tilewright_compatibility_test(other_tensors "int32_t flags;" "int32_t flags, more[2];" "differs in its tensors")
tilewright_compatibility_test(other_graphs "uint64_t uid;" "uint64_t uid, more;" "differs in its graphs")
tilewright_compatibility_test(other_operators "GGML_OP_DIAG," "GGML_OP_DIAG, GGML_OP_MORE," "differs in its operators")
tilewright_compatibility_test(other_buffers "// clear the entire buffer" "void* more;" "differs in its buffers")
tilewright_compatibility_test(other_backends "// (optional) event synchronization" "void* more;" "differs in its back ends")
