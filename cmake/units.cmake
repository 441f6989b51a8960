# Adds sources to a target as one translation unit. They then share the parsing of the headers and
# their instantiations, which is two thirds of the time that they take apart. Names in their unnamed
# namespaces must differ.
function(tilewright_unit target unit)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES UNITY_GROUP ${unit})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# Likewise, every source in some folders of src/.
function(tilewright_source_unit target unit)
  list(TRANSFORM ARGN REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/src/\\1/*.cpp" OUTPUT_VARIABLE patterns)
  if(PROJECT_IS_TOP_LEVEL) # Others' builds should not look for new files of ours.
    set(watch CONFIGURE_DEPENDS)
  endif()
  file(GLOB sources ${watch} ${patterns})
  tilewright_unit(${target} ${unit} ${sources})
endfunction()

function(tilewright_add_operators target)
  tilewright_source_unit(${target} products planning products)
  tilewright_source_unit(${target} attention attention rows layer)
  tilewright_source_unit(${target} recurrent recurrent)
  tilewright_source_unit(${target} weights weights)
endfunction()
