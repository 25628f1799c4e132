cmake_minimum_required(VERSION 3.25)
project(kvpool VERSION 0.2.0 LANGUAGES CXX)

option(KVPOOL_PYTHON "Build the Python modules" OFF)
option(KVPOOL_TESTS "Build the C++ tests" OFF)
option(KVPOOL_BENCH "Build the benchmarks' native parts" OFF)
option(KVPOOL_INSTALL "Install kvpool::core and its CMake package" ${PROJECT_IS_TOP_LEVEL})
set(KVPOOL_CUDA AUTO CACHE STRING "Build the CUDA module: AUTO (if nvcc is found), ON or OFF")
set(KVPOOL_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(KVPOOL_SANITIZE)
  add_compile_options(-fsanitize=${KVPOOL_SANITIZE} -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${KVPOOL_SANITIZE})
endif()
if(KVPOOL_PYTHON)
  # The fast paths cross from the bindings into the core's files, and should inline.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION LANGUAGES CXX)
  # They are flattened, and must stop at virtual calls: guessing through those would inline eviction
  # and all of strict mode, and take a minute to link.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-devirtualize-speculatively>)
endif()

# The books, with their private headers. Other projects link kvpool::core, from csrc/api.
file(GLOB core_sources CONFIGURE_DEPENDS csrc/core/*/*.cpp)
add_library(kvpool_core STATIC ${core_sources})
target_include_directories(kvpool_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc>)
target_compile_features(kvpool_core PUBLIC cxx_std_20)
# Eviction must decide alike on every machine, and some would fuse a product with a sum.
target_compile_options(kvpool_core PUBLIC -ffp-contract=off)

find_package(Threads REQUIRED)
file(GLOB backend_sources CONFIGURE_DEPENDS csrc/backends/*.cpp csrc/strict/*.cpp csrc/runtime/*.cpp)
add_library(kvpool_backends STATIC EXCLUDE_FROM_ALL ${backend_sources})
target_link_libraries(kvpool_backends PUBLIC kvpool_core Threads::Threads)

if(KVPOOL_PYTHON)
  add_subdirectory(csrc/bindings)
else()
  add_subdirectory(csrc/api)
endif()
if(KVPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(KVPOOL_BENCH)
  add_subdirectory(bench/native)
endif()
