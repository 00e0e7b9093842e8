# relace_optimize(TARGET TRAIN COMMAND... [DEPENDS FILE...] [OUTPUT FILE])
#
# Adds the target TARGET_fast, which trains TARGET by running COMMAND in the current source folder,
# and writes it optimised to OUTPUT. By default that is TARGET.fast in the current binary folder.
# In COMMAND, {} stands for the program.

find_program(RELACE relace REQUIRED)

function(relace_optimize target)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "OUTPUT" "TRAIN;DEPENDS")
  if(NOT given_OUTPUT)
    set(given_OUTPUT "${target}.fast")
  endif()
  get_filename_component(output "${given_OUTPUT}" ABSOLUTE BASE_DIR "${CMAKE_CURRENT_BINARY_DIR}")
  target_link_options(${target} PRIVATE "LINKER:--emit-relocs")
  add_custom_command(
    OUTPUT "${output}"
    COMMAND "${RELACE}" optimize "$<TARGET_FILE:${target}>" -o "${output}" -- ${given_TRAIN}
    DEPENDS ${target} ${given_DEPENDS}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    VERBATIM)
  add_custom_target(${target}_fast ALL DEPENDS "${output}")
endfunction()
