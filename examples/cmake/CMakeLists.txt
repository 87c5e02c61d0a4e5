# gemmforge generate --arch sm90 --from shapes.csv -o generated
# cmake -S . -B build && cmake --build build && build/demo
cmake_minimum_required(VERSION 3.18)
project(demo C)

set(GENERATED "${CMAKE_CURRENT_SOURCE_DIR}/generated" CACHE PATH "Where gemmforge wrote the library")
include("${GENERATED}/gemmlib.cmake")

add_executable(demo main.c)
target_link_libraries(demo PRIVATE gemmlib)
