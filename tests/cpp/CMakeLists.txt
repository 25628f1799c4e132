find_package(doctest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(kvpool_tests ${test_sources})
target_link_libraries(kvpool_tests PRIVATE kvpool_backends kvpool::core doctest::doctest)
target_include_directories(kvpool_tests PRIVATE ${PROJECT_SOURCE_DIR}/examples/cpp)
target_compile_definitions(kvpool_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
# Optimising doctest's own runner would take longer than all the tests do.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS "-O0;-g0")

add_test(NAME kvpool_tests COMMAND kvpool_tests)

add_executable(kvpool_threads threads/threads.cpp)
target_link_libraries(kvpool_threads PRIVATE kvpool::core Threads::Threads)
add_test(NAME kvpool_threads COMMAND kvpool_threads)

add_subdirectory(manual)
