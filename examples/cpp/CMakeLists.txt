cmake_minimum_required(VERSION 3.25)
project(scheduler LANGUAGES CXX)

find_package(kvpool 0.1 REQUIRED)
add_executable(scheduler scheduler.cpp)
target_link_libraries(scheduler PRIVATE kvpool::core)
add_executable(hybrid hybrid.cpp)
target_link_libraries(hybrid PRIVATE kvpool::core)
