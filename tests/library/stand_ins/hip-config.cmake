add_library(hip::host INTERFACE IMPORTED)
target_include_directories(hip::host INTERFACE "${CMAKE_CURRENT_LIST_DIR}")
target_link_libraries(hip::host INTERFACE "${STAND_IN}")
