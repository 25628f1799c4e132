# docs/cpp.md is true: its snippets run, and the examples print what it shows.
set(page ${PROJECT_SOURCE_DIR}/docs/cpp.md)
set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_custom_command(OUTPUT snippets.cpp DEPENDS ${page} snippets.cmake
  COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DPROGRAM=snippets.cpp -P ${here}/snippets.cmake)
add_executable(kvpool_snippets ${CMAKE_CURRENT_BINARY_DIR}/snippets.cpp)
target_link_libraries(kvpool_snippets PRIVATE kvpool::core)
add_test(NAME kvpool_snippets COMMAND kvpool_snippets)

foreach(example scheduler hybrid)
  add_executable(kvpool_${example} ${PROJECT_SOURCE_DIR}/examples/cpp/${example}.cpp)
  target_link_libraries(kvpool_${example} PRIVATE kvpool::core)
  add_test(NAME kvpool_${example} COMMAND ${CMAKE_COMMAND} -DPAGE=${page}
    -DEXAMPLE=$<TARGET_FILE:kvpool_${example}> -P ${here}/output.cmake)
endforeach()
