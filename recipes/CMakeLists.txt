cmake_minimum_required(VERSION 3.18)
project(app C)
include(Relace.cmake)

add_executable(app app.c)
relace_optimize(app TRAIN {} typical-input.txt DEPENDS typical-input.txt)
