<!-- A scene unlike the built-in rooms: a dark, long hall with a bench, a rack, crates and a robot. -->
<mujoco>
  <visual><headlight ambient=".55 .55 .55" diffuse=".4 .4 .4" specular="0 0 0"/></visual>
  <asset>
    <texture name="board" type="cube" builtin="checker" rgb1=".9 .75 .1" rgb2=".1 .1 .1" width="64" height="64"/>
    <material name="board" texture="board"/>
  </asset>
  <default><geom type="box" rgba=".36 .4 .45 1"/></default>
  <worldbody>
    <geom size="5 3 .05" pos="0 0 -.05" rgba=".3 .3 .3 1"/>
    <geom size="5 3 .05" pos="0 0 3.55" rgba=".2 .2 .22 1"/>
    <geom size="5 .05 1.8" pos="0 3 1.75"/>
    <geom size="5 .05 1.8" pos="0 -3 1.75"/>
    <geom size=".05 3 1.8" pos="5 0 1.75"/>
    <geom size=".05 3 1.8" pos="-5 0 1.75"/>
    <body name="bench" pos="-2.5 2.55 0">
      <geom size="1.1 .4 .04" pos="0 0 .9" rgba=".8 .6 .35 1"/>
      <geom size="1.1 .02 .5" pos="0 .38 1.6" rgba=".85 .85 .8 1"/>
      <replicate count="2" offset="2 0 0"><geom size=".05 .35 .45" pos="-1 0 .45" rgba=".1 .3 .7 1"/></replicate>
      <replicate count="6" offset=".34 0 0">
        <geom size=".03 .02 .2" pos="-.85 .34 1.55" rgba=".8 .1 .1 1"/>
        <geom size=".1 .02 .04" pos="-.85 .33 1.78" rgba=".1 .1 .1 1"/>
      </replicate>
    </body>
    <body name="rack" pos="4.6 -1 0">
      <replicate count="2" offset="0 1.8 0"><geom size=".3 .04 1.3" pos="0 -.9 1.3" rgba=".9 .45 .1 1"/></replicate>
      <replicate count="4" offset="0 0 .65">
        <geom size=".3 .9 .03" pos="0 0 .2" rgba=".9 .45 .1 1"/>
        <geom type="cylinder" size=".16 .2" pos="0 -.5 .43" rgba=".2 .6 .9 1"/>
        <geom size=".2 .25 .15" pos="0 .35 .38" rgba=".85 .8 .65 1"/>
      </replicate>
    </body>
    <body name="crates" pos="-4.3 -2.3 0">
      <replicate count="2" offset=".85 0 0"><geom size=".38 .38 .38" pos="0 0 .38" material="board" rgba="1 1 1 1"/></replicate>
      <geom size=".38 .38 .38" pos=".4 0 1.14" euler="0 0 25" material="board" rgba="1 1 1 1"/>
    </body>
    <body name="robot" pos="1.5 2.5 0">
      <geom type="cylinder" size=".35 .25" pos="0 0 .25" rgba=".1 .1 .1 1"/>
      <geom type="capsule" size=".12" fromto="0 0 .5 -.4 0 1.4" rgba="1 .8 .1 1"/>
      <geom type="sphere" size=".18" pos="-.4 0 1.4" rgba=".1 .1 .1 1"/>
      <geom type="capsule" size=".09" fromto="-.4 0 1.4 .6 0 1.7" rgba="1 .8 .1 1"/>
      <geom size=".08 .08 .2" pos=".65 0 1.5" rgba=".9 .9 .9 1"/>
    </body>
  </worldbody>
</mujoco>
